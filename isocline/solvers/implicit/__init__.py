"""The methods that solve their equations by Newton's iteration."""
