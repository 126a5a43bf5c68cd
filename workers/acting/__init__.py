"""The one acting loop, and the fragments and evaluation episodes that it makes. Imports no torch."""
