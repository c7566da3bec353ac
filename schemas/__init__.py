"""JSON Schemas of the recipe, the ranges file and every --json report; installed as qtool.schemas."""
