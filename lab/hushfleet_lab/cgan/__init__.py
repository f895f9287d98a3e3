"""A conditional GAN with two generators and two discriminators (Palanisamy et al.)."""
