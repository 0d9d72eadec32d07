"""What a state can hold, such as arrays, modules and optimizers, and the names that each gets."""
