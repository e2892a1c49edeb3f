"""A seeded simulation of the whole box. docs/whole-box.md gives the method."""
