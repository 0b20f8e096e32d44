"""What turns tokens into logits for `generate`: our lean decoder, or the model's own forward."""
