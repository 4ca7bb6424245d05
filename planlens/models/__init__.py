"""The model interface and its back ends. Nothing else imports TransformerLens or nnsight."""
