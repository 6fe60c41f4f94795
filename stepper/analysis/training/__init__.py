"""A training run over many steps: `history` keeps its losses and norms, and `growth` reads them."""
