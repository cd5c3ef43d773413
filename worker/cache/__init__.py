"""Who holds which page, and what can be reused. Plain integers and bytes."""
