"""The NADS strategy: a distribution over architectures, learned by maximising WAIC."""
