"""The paper's domains."""
