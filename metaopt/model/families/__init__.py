"""All that metaopt knows of particular kinds of models, their libraries' private names included."""
