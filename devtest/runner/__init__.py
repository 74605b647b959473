"""The supervisor, which shares tests among workers and outlives them. It never imports torch."""
