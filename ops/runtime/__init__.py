"""How kernels are chosen, loaded, called and recorded, and the memory that they use."""
