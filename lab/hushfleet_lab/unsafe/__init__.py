"""The papers' ciphers, each beside what is wrong with it. Protect nothing with them."""
