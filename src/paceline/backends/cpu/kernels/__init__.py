"""Generators of vector code. Each writes one LLVM function for a given instruction set."""
