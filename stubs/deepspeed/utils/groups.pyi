_WORLD_GROUP: object
