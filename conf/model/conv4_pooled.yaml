# Max-pooling, as in the later paper. It runs on the reference engine.
name: conv4_pooled
