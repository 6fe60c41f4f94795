"""Records Keras under its torch back end, where it runs op by op."""
