"""What Hugging Face's `Trainer` in the controller uses in place of a model and an optimizer."""
