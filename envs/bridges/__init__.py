"""Envs for outside protocols that publish their own messages. They use nothing but what `gymwire.envs` exports."""
