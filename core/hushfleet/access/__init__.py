"""Who may do and read what: policies, attribute-based encryption, certificates, signatures."""
