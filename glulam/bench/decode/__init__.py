"""`glulam bench --suite decode`: a whole Llama, generating."""
