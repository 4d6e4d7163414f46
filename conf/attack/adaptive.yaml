# As boosted, and then the attacker trains through the sanitizer that eval.sanitize describes.
name: adaptive
