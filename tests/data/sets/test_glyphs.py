def test_glyphs_are_the_ones_that_stored_runs_name(images):
    assert images.sha256 == "06cf123ae1add77ced940dddcc3fd360b1cffbcd4d600cff7bc18497122ed686"
