"""What every operator shares: the compiled library, the wiring into torch, and checks."""
