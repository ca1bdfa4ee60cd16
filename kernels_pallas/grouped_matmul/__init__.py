"""A matmul in which each row has the weights of its own expert, and costs nothing for the others."""
