"""The Hilbert-Schmidt independence criterion (HSIC), on which CKA and its relatives rest.

HSIC(K, L) is the inner product of two centred Gram matrices. Each file has the plans for one kind
of kernel, which differ in what they keep of a layer: its features, or its n x n Gram matrix.
"""
