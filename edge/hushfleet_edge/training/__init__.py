"""Taking part in a job: the child process, its handlers, and the ledger of what it has given."""
