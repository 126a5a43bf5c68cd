"""From message declarations to Gymnasium spaces and back."""
