"""The reader's side: downloading results, checking them and decrypting them."""
