"""The parts that every screen is made of. Each draws what it is handed."""
