"""The private names of other libraries that Gymwire uses, with one module for each library."""
