# Omniglot where it can be had, otherwise glyphs.
name: auto
