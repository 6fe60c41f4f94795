"""Records the ops that an eager program really runs, and makes a graph of them."""
