"""The engine: the arena, the strided matrix, products, and the forward and backward loops."""
