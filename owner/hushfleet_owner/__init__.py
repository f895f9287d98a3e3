"""The owner's side: its keys and ledger, members, training and releases."""
