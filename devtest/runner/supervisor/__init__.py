"""The supervisor distributes tests among workers and outlives them. It never imports torch."""
