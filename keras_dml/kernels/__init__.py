"""Compute shaders of our own: what one computes (`ir`), its scalar code (`codegen`), and its binary form (`dxil`)."""
