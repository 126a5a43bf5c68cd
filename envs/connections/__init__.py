"""The Connection base class and the bundled transports."""
