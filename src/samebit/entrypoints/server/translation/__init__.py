"""What the Responses and Messages routes share, as translations of a chat."""
