//! What a back end has, and the rules that fit a graph to it.
