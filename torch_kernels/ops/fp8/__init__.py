"""FP8 quantisation and products."""
