"""Takes out of a call and its report what must not reach whoever gets a saved call or a page."""
