"""`hushfleet dashboard`: a page that is decrypted and drawn on the reader's own machine."""
