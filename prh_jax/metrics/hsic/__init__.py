"""The Hilbert-Schmidt independence criterion (HSIC), on which CKA and its relatives rest."""
