"""TFLite export: conversion, quantization, verification and reporting. Requires TensorFlow."""
