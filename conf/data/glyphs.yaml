# Generated characters; needs no download.
name: glyphs
