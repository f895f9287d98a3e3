"""The side that holds the secret key: it encrypts requests and decrypts replies."""
