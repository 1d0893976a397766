"""The paper's evaluation: methods by seeds on the same data, one table, and the figures."""
