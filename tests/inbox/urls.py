from django.urls import include, path

from project.urls import urlpatterns as shop

urlpatterns = [path("tasks/", include("dbos_django.inbox.urls")), *shop]
