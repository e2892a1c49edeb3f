"""How the box shows itself: to tenants in a browser, to marketplaces, and to API tools."""
