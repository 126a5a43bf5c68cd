"""SB3's policies as a pure step in torch, and keeping the actors equal to the learner's policy."""
