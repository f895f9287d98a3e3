"""Vector quantisation of images, with codebooks refined by hummingbirds."""
