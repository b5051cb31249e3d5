"""Speed-ups for native arithmetic. They are applied to built modules, so the model's code does not depend on them."""
