from hybrid_ep.compat._spawned import install_in_place_of

if not __package__:
    install_in_place_of(__name__)
